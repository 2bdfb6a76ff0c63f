"""Whether the tokenizer that Muster builds from a GGUF file gives llama.cpp's ids.

Usage: gguf_vocabularies.py FOLDER [--every-pre-tokenizer FILE.gguf]

Each NAME.gguf in FOLDER with NAME.gguf.inp and NAME.gguf.out beside it, as llama.cpp's own test vocabularies have, must
give those ids. With `llama-tokenize` on PATH, every GGUF there is also compared with that on random texts.
--every-pre-tokenizer does the same for that file's byte-level vocabulary under each pre-tokenizer's name.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from muster.common.protocol.generation import Text
from muster.workers.checkpoints.files.gguf import LazyArray
from muster.workers.checkpoints.sources import open_checkpoint
from muster.workers.text.tokenizer.loading import load_tokenizer
from muster.workers.text.tokenizer.pre_tokenizers import RULES
from tests.support.gguf_files import write_gguf
from tests.support.gguf_texts import TEXTS, random_texts

SEPARATOR = "\n__ggml_vocab_test__\n"


def against_listed_ids(path: Path) -> bool:
    texts = Path(f"{path}.inp").read_bytes().decode().split(SEPARATOR)[:-1]
    listed = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = load_tokenizer(path)
    found = [tokenizer.encode(Text(text), sys.maxsize, adds_special_tokens=False) for text in texts]
    same = sum(ours == theirs for ours, theirs in zip(found, listed, strict=True))
    print(f"{path.name}: {same} of {len(texts)} texts give their listed ids")
    return same == len(texts)


def against_llama_cpp(path: Path) -> bool:
    tokenizer = load_tokenizer(path)
    # A control token between the texts makes each a text of its own, in one run of the program.
    text = min(tokenizer.token_bytes.control_ids, default="\n").join([*TEXTS, *random_texts(1000)])
    command = ["llama-tokenize", "--model", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    theirs = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    ours = tokenizer.encode(Text(text), sys.maxsize)
    if ours == theirs:
        print(f"{path.name}: the same {len(ours):,} ids as llama-tokenize")
        return True
    at = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), 0)
    pieces = [list(map(tokenizer.token_bytes.spelled, ids[max(0, at - 3) : at + 5])) for ids in (ours, theirs)]
    print(f"{path.name}: DIFFERS at token {at}: ours {pieces[0]}, theirs {pieces[1]}")
    return False


def under_names(path: Path, names: Iterable[str]) -> bool:
    metadata = open_checkpoint(str(path)).headers().config
    kept = {key: value for key, value in metadata.items() if key.startswith("tokenizer.ggml.") and "add_bos" not in key}
    kept = {key: value.values() if isinstance(value, LazyArray) else value for key, value in kept.items()}
    with tempfile.TemporaryDirectory() as folder:
        files = (write_gguf(Path(folder, f"{name}.gguf"), kept | {"tokenizer.ggml.pre": name}) for name in names)
        return all(list(map(against_llama_cpp, files)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every-pre-tokenizer", type=Path, metavar="FILE.gguf")
    args = parser.parse_args()
    files = sorted(args.folder.glob("*.gguf"))
    results = [against_listed_ids(path) for path in files if Path(f"{path}.inp").exists()]
    if shutil.which("llama-tokenize"):
        results += map(against_llama_cpp, files)
    if args.every_pre_tokenizer:
        results.append(under_names(args.every_pre_tokenizer, RULES))
    sys.exit(not (results and all(results)))


if __name__ == "__main__":
    main()
