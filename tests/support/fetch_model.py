"""`python fetch_model.py NAME` downloads one commit file by file, so a mirror need not list repositories."""

import sys

from huggingface_hub import hf_hub_download

from workers.hub import FEATURE_FILES, TOKENIZER_FILES, download

OTHER_FILES = ("generation_config.json", "tokenizer.json", "normalizer.json", "vocab.json", "merges.txt")

if __name__ == "__main__":
    name = sys.argv[1]
    commit = download(name, None, "config.json").parent.name
    for file in (*TOKENIZER_FILES, *FEATURE_FILES, *OTHER_FILES):
        download(name, commit, file)
    hf_hub_download(name, "model.safetensors", revision=commit)  # last, since it marks the download as whole
