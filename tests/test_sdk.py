"""What a target written against a released `stepwell.sdk` may rely on."""

from stepwell.sdk.patterns import Function


def test_a_function_takes_its_released_fields_in_their_order():
    function = Function("kernel", [], [], set(), [], [], True, False, {"mark": 1})
    assert function.attributes == {"mark": 1} and function.is_branch is False
