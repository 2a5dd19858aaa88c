"""Find a leak in a PyTorch job with `gpumemprof`.

From the root of a checkout: python -m examples.scenarios.torch_end_to_end_scenario
"""

from examples.scenarios._end_to_end import ELEMENTS, main


def make_step():
    import torch

    weights = torch.ones(ELEMENTS, device="cuda" if torch.cuda.is_available() else "cpu")
    return lambda number: torch.tanh(weights * number)


if __name__ == "__main__":
    main("gpumemprof", "stormlog.cli", __spec__.name, make_step)
