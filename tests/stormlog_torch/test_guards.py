"""Dynamo's reasons for compiling again, in the spellings of several releases."""

import pytest

from stormlog.torch._guards import explain


@pytest.mark.parametrize(
    ("reason", "cause", "detail"),
    [
        (
            "0/1: L['lr'] == 1e-05  # x * lr  # a.py:7",
            "python_scalar",
            "lr == 1e-05 no longer holds",
        ),
        ("0/0: len(L['xs']) == 2", "shape", "len(xs) == 2 no longer holds"),
        ("0/2: 2 <= x.size()[0]  # (duck sizing)", "shape", "2 <= x.size()[0] no longer holds"),
        ("0/0: mask is None", "static_argument", "mask is None no longer holds"),
        ("1/0: ___check_type_id(L['cfg'], 9400)", "new_function", "cfg is of another type"),
        ("0/0: GLOBAL_STATE changed: grad_mode ", "other", "GLOBAL_STATE changed: grad_mode"),
        ("0/0: L['user'] == 'hunter2'", "static_argument", "user == '<hidden>' no longer holds"),
        (
            "0/0: tensor 'L['x']['hunter2']['ids']' size mismatch",
            "shape",
            "tensor 'x[*]['ids']' size mismatch",
        ),
        ("26/0: ", "other", None),
    ],
)
def test_a_failed_guard_becomes_a_cause_and_a_detail(reason, cause, detail):
    assert explain(reason) == (cause, detail)
