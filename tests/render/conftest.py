import pytest

from torchsan.findings import Finding, Place, Remark, Report


def make_report(text=""):
    """A report with every part that a renderer shows; `text` goes into all the user's strings."""
    line = f"    spread = (x - mean).pow(2).mean().sqrt()  # {text}"
    place = Place(f"model{text}.py", 41, f"forward{text}", line, 13, 44)
    stop = {"file": place.file, "line": 41, "source": line, "module": f"norm{text}"}
    overflow = Finding(
        "result-overflow",
        "precision",
        "error",
        f"`pow` gave 97344, and float16 ends at 65504{text}",
        f"compute the norm in float32: `x.float()`{text}",
        op=f"aten.pow.Tensor_Scalar{text}",
        module=f"blocks.2.norm{text}",
        location=place,
        stack=(Place("train.py", 9, "<module>", "main()"), place),
        step=7,
        label=f"3 of 4096 results are Inf{text}",
        remarks=(Remark("origin", f"312 was made at{text}", place),),
        details={
            "dtype": "float16",
            "damage": f"the loss{text}",
            "path": [
                {**stop, "op": f"aten.pow{text}", "phase": "forward", "holds": "inf"},
                {**stop, "op": "aten.div", "phase": "backward", "holds": "nan"},
            ],
            "operands": [
                {"name": f"x{text}", "value": 312.0, "low": -0.2, "high": 312.0},
                {"name": "mask", "value": -1e9, "low": -1e9, "high": -1e9},
            ],
            "repro": {"source": f"import torch\n{text}\n", "files": [f"x{text}.safetensors"]},
        },
    )
    edges = Finding(
        "edge-out-of-range",
        "graph",
        "warning",
        "edge 5 names node 34, and the graph has 34 nodes",
        "",
        details={
            "bound": 34,
            "count": 9,
            "edge_type": f"cites{text}",
            "bad_edges": [
                {"edge": 5, "source": 2, "target": 34},
                {"edge": 18, "source": -1, "target": 33},
            ],
        },
    )
    losses = [2.3, 1.9, 1.7, 4.0, 61.0, 900.0, 4e4, float("nan")]
    return Report(
        (overflow, edges),
        level="full",
        checked={"op": 1200},
        unseen=(f"a compiled region{text}",),
        history=tuple(
            {"step": step, "loss": loss, "grad_norm": 1.0 + step}
            for step, loss in enumerate(losses)
        ),
        versions={"torchsan": "0.1.0", "torch": f"2.13.0{text}"},
    )


@pytest.fixture
def full_report():
    return make_report
