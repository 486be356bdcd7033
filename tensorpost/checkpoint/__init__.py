"""Checkpoints: `save` and `load`, as containers of the engine.

A checkpoint is a message whose bodies are the data sections of safetensors files. The message's
head lies in the metadata of the only file, or in the index of the shards. So other tools see named
tensors, and `load` sees the whole value with its digests.

To save (`saving.py`), the engine takes the value apart, and `contents.py` gives each array a name
and a place in a file. `committing.py` streams the files out, has `changes.py` confirm that no array
changed meanwhile, and only then replaces the old checkpoint, in one step. A save in the background
first copies the arrays, and then does the same on a thread (`background.py`).

To load (`loading.py`), `locating.py` finds the file at which the checkpoint starts, and
`opening.py` tells its kind by its first bytes. Safetensors and messages become a `Checkpoint`
(`container.py`), and pickled files a `Pickled`. The engine reads both like any message.
Another tool's safetensors get a made-up head with a flat
dict and no digests (`safetensors_files.py`). Folders of ranks are joined in `ranks/`, and pickled
files are translated in `foreign/`. `verifying.py` and `comparing.py` read the same containers for
the commands `verify` and `diff`.
"""
