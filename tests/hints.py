"""Whether a code's fixed example is its faulty one with the printed hint applied.

A new code passes by itself if its example takes over code from the hint. For a hint in words, quote
those that the example follows in `IN_WORDS`.
"""

import difflib
import keyword
import re

IN_WORDS = {
    "assertion-failed": "what it requires of your input",
    "batch-count-mismatch": "count them again",
    "collective-mismatch": "move the call out of it",
    "divergence": "by a factor of 10",
    "diverging-loss": "to about 0.0012",
    "edge-crosses-graphs": "check the graphs' sizes",
    "edge-out-of-range": "subtract 1",
    "feature-count-mismatch": "repeat their features",
    "fully-masked-row": "unmask the diagonal",
    "impossible-target": "downsample less",
    "ineffective-mask": "pass a bool mask",
    "lossy-cast": "subtract the first one before the cast",
    "lost-update": "start it as a float64 tensor",
    "misplaced-clipping": "move it between `backward()` and `step()`",
    "nonfinite-result": "is not defined for them",
    "nonfinite-untraced": "--full-from 0",
    "out-of-memory": "check the shapes at this line",
    "parameter-remade": "make it once",
    "replica-drift": "not `model.module`",
    "samples-mixed": "check the `dim`",
    "saved-tensor-overwritten": "make a new tensor",
    "shadow-mismatch": "run this op in float32",
    "shape-mismatch": "`in_features=144`",
    "size-mismatch": "shorten the lengths in the same way",
    "softmax-of-one-value": "`dim=1`",
    "unrepeatable-fault": "a random generator of your own",
    "untrained-weights": "make the optimizer after the model's last change",
    "weights-cut-off": "no `.detach()`",
    "wrong-loss-input": "leave out that `softmax`",
    "zero-learning-rate": "step it once an epoch",
}
_TOKEN = re.compile(r"\d[\d.]*(?:e-?\d+)?|\.?\w+(?:\(|=(?!=))?|[=!<>]=|[-+*/<>~]")
_OWN_NAMES = ("op(", "torch", "nn", "F", ".nn", ".functional")


def tokens(code, placeholders=True):
    """A bare name in a hint stands for any of the program's, unless it is all there is."""
    found = [each for each in _TOKEN.findall(code) if each not in _OWN_NAMES]
    names = [each for each in found if each.isidentifier() and not keyword.iskeyword(each)]
    kept = [each for each in found if not (placeholders and each in names)] or found
    return {each.strip(".(=") or each for each in kept}


def followed_code(hint, faulty, fixed):
    """The hint's pieces of code that the edit has written, or moved."""
    lines = list(difflib.ndiff(faulty.splitlines(), fixed.splitlines()))
    old, new = ([line[2:].strip() for line in lines if line[0] == sign] for sign in "-+")
    written = tokens("\n".join(new), placeholders=False)
    replaced = tokens("\n".join(line for line in old if line not in new), placeholders=False)
    pieces = ((piece, tokens(piece)) for piece in re.findall(r"`([^`]+)`", hint))
    return [piece for piece, needed in pieces if needed <= written and not needed <= replaced]


def follows(entry, hint):
    if entry.name in IN_WORDS:
        return IN_WORDS[entry.name] in hint
    return bool(followed_code(hint, entry.faulty, entry.fixed))
