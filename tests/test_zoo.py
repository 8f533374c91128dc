"""A sample of the zoo, which `make zoo` runs whole."""

import pytest
import torch

from conformance.outcomes import PASS, UNSUPPORTED
from conformance.zoo import trial
from conformance.zoo.instances import enliven
from conformance.zoo.table import section


@pytest.mark.parametrize("case", ["transformers/mpt", "timm/mlp_mixer"])
def test_an_architecture_is_right_with_fixed_and_open_sizes(case):
    result = trial.run(*case.split("/"))
    assert (result["fixed"], result["open"]) == ([PASS, ""], [PASS, ""])
    assert result["ms"].keys() == {"eager", "fixed", "open"}


def test_no_weight_stays_a_constant():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 5))
    torch.nn.init.zeros_(model[1].weight)
    assert all(value.std() > 0 for value in enliven(model).state_dict().values() if value.is_floating_point())


def test_the_table_counts_and_names():
    right = {
        "fixed": [PASS, ""],
        "open": [UNSUPPORTED, "UnsupportedError: aten.x at a.py:3"],
        "ms": {"eager": 2, "fixed": 4},
    }
    text = "\n".join(section({"timm/a": right, "timm/b": None}))
    assert "1, drawn at random, of the 2" in " ".join(text.split())
    assert "| timm | fixed | 1 | 0 | 0 | 1 (100%) | 0 | 0 | 0.5x" in text and "| `timm/a` | aten.x |" in text
    assert "### Slower than eager\n\n`timm/a`" in text
