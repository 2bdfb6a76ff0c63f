import base64
import io

from PIL import Image, ImageDraw


def drawn(colour="red", size=(128, 128), format="PNG"):
    """A disc on white."""
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((size[0] // 8, size[1] // 8, size[0] * 7 // 8, size[1] * 7 // 8), fill=colour)
    return saved(image, format)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def image_part(image, **fields):
    url = image if isinstance(image, str) else f"data:image/png;base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def text_part(text):
    return {"type": "text", "text": text}
