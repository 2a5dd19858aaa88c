"""An estimate's remedies, against the estimate of the job with each applied."""

import pytest


@pytest.fixture(scope="module")
def outcomes(outcomes_of):
    return outcomes_of("remedied_jobs.py")


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ("deep", "checkpointing"),
        ("many words", "a chunked loss"),
        ("wide", "a fused optimizer"),
        ("inference", "no_grad"),
    ],
)
def test_the_first_remedy_saves_what_it_says_and_is_not_offered_again(outcomes, job, expected):
    name, predicted, real, offered_after = outcomes[job]
    assert name == expected
    assert predicted == pytest.approx(real, rel=0.1)
    assert name not in offered_after
