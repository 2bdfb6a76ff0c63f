from common.sizes import readable_size

__all__ = ["readable_size"]
