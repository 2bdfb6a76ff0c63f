from workers.backends.decoder_worker import DecoderWorker, Loading, RankRunner


class CpuWorker(DecoderWorker):
    backend = "cpu"

    @staticmethod
    def load_share(loading: Loading) -> tuple[RankRunner, str]:
        from workers.backends.cpu.loading import load_runner

        return load_runner(loading)
