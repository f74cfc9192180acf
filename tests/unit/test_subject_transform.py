import pytest

from shf.brokers.nats.subject_transform import SubjectTransform


@pytest.mark.parametrize(
    ("source", "destination", "subject", "expected"),
    [
        ("in.>", "out.>", "in.a.b", ["out.a.b"]),
        ("in.>", "out.>", ">", ["out.>"]),
        (">", "eu.>", "orders.*", ["eu.orders.*"]),
        ("in.*.*", "out.$2.{{ Wildcard(1) }}", "in.a.>", ["out.*.a"]),
        ("in.*", "out.{{partition(3,1)}}.$1", "in.a", ["out.*.a"]),
        ("in.*", "out.{{split(1,-)}}.end", "in.a-b", ["out.>"]),
        ("in.*", "", "*.a", ["in.a"]),
        ("in.*", "out.$1", "other.a", []),
    ],
)
def test_apply(source, destination, subject, expected):
    assert SubjectTransform(source, destination).apply([subject]) == expected


def test_apply_or_keep_keeps_partly_matching_subjects():
    transform = SubjectTransform("in.a.>", "out.>")

    assert transform.apply_or_keep(["in.>", "other"]) == ["out.>", "in.>", "other"]
    assert transform.apply_or_keep(["in.a.b"]) == ["out.b"]
