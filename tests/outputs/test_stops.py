from hypothesis import given, settings
from hypothesis import strategies as st

from turnout.outputs.stop_strings import StopStrings


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    include=st.booleans(),
    exempt=st.integers(0, 4),
)
def test_the_first_completed_stop_wins_however_the_text_is_cut(pieces, stops, include, exempt):
    text = "".join(pieces)
    expected = (text, None)
    for end in range(exempt + 1, len(text) + 1):
        if stop := max(filter(text[:end].endswith, stops), key=len, default=None):
            expected = (text[: end if include else end - len(stop)], stop)
            break

    search, shown, found = StopStrings(stops, include), "", None
    search.arm(exempt)
    for piece in pieces:
        safe, found = search.add(piece)
        shown += safe
        if found:
            break
    assert (shown if found else shown + search.rest(), found) == expected


def test_only_what_could_begin_a_stop_is_held_back():
    search = StopStrings(["END"], include_stop=False)
    search.arm()
    assert [search.add(piece)[0] for piece in ["abc", "dE", "N", "E", "x"]] == [
        "abc",
        "d",
        "",
        "EN",
        "Ex",
    ]
