"""Comparing a Verdict or Basis with text."""

import operator

import pytest

import mefa


@pytest.mark.parametrize("kind", [mefa.Verdict, mefa.Basis])
def test_a_verdict_or_basis_equals_its_name_and_refuses_other_text(kind):
    for member in kind:
        assert kind(member.value) is kind[member.name] is member
        assert member not in (None, member.value)
        for other in kind:
            same = member is other
            assert (member == other, member == other.name, other.name == member) == (same,) * 3
            assert (member != other, member != other.name) == (not same,) * 2
            assert (member in {other.name}, other.name in {member}) == (same,) * 2
        for text in (member.name.lower(), "GUILTY", ""):
            for compare in (operator.eq, operator.ne, lambda a, b: b in [a]):
                with pytest.raises(mefa.InvalidInputError, match=", ".join(kind.__members__)):
                    compare(member, text)
