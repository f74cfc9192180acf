import itertools

from hypothesis import given
from hypothesis import strategies as st

from shf.core.subjects import covers_subject, subjects_overlap, widen_subject

LITERALS = [tokens for length in range(1, 5) for tokens in itertools.product("abc", repeat=length)]

subjects = st.builds(
    lambda head, last: ".".join([*head, last]),
    st.lists(st.sampled_from("ab*"), max_size=2),
    st.sampled_from("ab*>"),
)


def get_matching_literals(subject):
    def is_match(pattern, tokens):
        if not pattern or not tokens:
            return not pattern and not tokens
        return pattern[0] == ">" or (pattern[0] in ("*", tokens[0]) and is_match(pattern[1:], tokens[1:]))

    return {tokens for tokens in LITERALS if is_match(subject.split("."), tokens)}


@given(subjects, subjects)
def test_overlap_and_coverage_agree_with_sets_of_matching_literals(first, second):
    assert subjects_overlap(first, second) == bool(
        get_matching_literals(first) & get_matching_literals(second)
    )
    assert covers_subject(first, second) == (get_matching_literals(first) >= get_matching_literals(second))


@given(subjects, st.lists(subjects, max_size=5))
def test_widened_subject_covers_every_overlapping_subject(subject, candidates):
    widened = widen_subject(subject, candidates)
    assert all(
        covers_subject(widened, candidate) or not subjects_overlap(widened, candidate)
        for candidate in candidates
    )
    assert covers_subject(widened, subject)
