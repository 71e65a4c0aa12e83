"""Reads the words in a tensor's name, which tell what an input or an output is for."""

import re

_RECURRENT = {"h0": "h", "hn": "h", "c0": "c", "cn": "c"}  # PyTorch's names for an LSTM's states.


def words_of(name: str) -> list[str]:
    """The words and numbers of a name in any case style, in the singular."""
    name = _RECURRENT.get(name.lower().replace("_", ""), name)
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name))
    return [word if word.endswith("ss") else word.removesuffix("s") for word in words]
