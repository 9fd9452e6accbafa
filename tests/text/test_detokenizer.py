from hypothesis import given
from hypothesis import strategies as st

from moeray.text.detokenizer import Detokenizer, TextOffsets

WORDS = st.text("ab é漢😀", min_size=1, max_size=3)


def decode(tokens):
    return b"".join(tokens).decode(errors="replace")


def stream(tokens, stops=(), prompt=(b"x",)):
    text, deltas = Detokenizer(decode, prompt, stops), []
    for number, token in enumerate(tokens, 1):
        deltas.append(text.push([token], last=number == len(tokens)))
        if text.stopped:
            break
    return deltas


@given(st.text("ab é漢😀", min_size=1, max_size=20), st.lists(WORDS, max_size=3), st.integers(1, 5))
def test_pieces_are_the_text_before_the_first_stop(text, stops, size):
    data = text.encode()
    tokens = [data[start : start + size] for start in range(0, len(data), size)]
    expected = text
    for count in range(len(tokens) + 1):
        so_far = b"".join(tokens[:count]).decode(errors="ignore")
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            expected = text[: min(found)]
            break
    assert "".join(stream(tokens, stops)) == expected


@given(st.lists(st.binary(max_size=3), min_size=1))
def test_any_bytes_stream_to_what_they_decode_to(tokens):
    assert "".join(stream(tokens)) == decode(tokens)


def test_text_is_held_only_while_it_could_be_a_stop():
    assert stream([b"a", b"E", b"N", b"x", b"E"], ["END"]) == ["a", "", "", "ENx", "E"]


def test_a_prompt_that_ends_inside_a_character_adds_nothing():
    assert stream([b"ok"], prompt=[b"a", b"\xe6"]) == ["ok"]


def test_a_leading_space_survives_tokenizers_that_strip_it():
    text = Detokenizer(lambda tokens: "".join(tokens).lstrip(), [" Hello"], [])
    assert [text.push([token], False) for token in (" big", "", " world")] == [" big", "", " world"]


def test_a_run_of_stray_bytes_does_not_hold_up_the_stream():
    assert stream([b"\xff"] * 20)[8:19] == ["\N{REPLACEMENT CHARACTER}"] * 11


def test_a_run_of_stray_bytes_is_not_decoded_over_and_over():
    sizes = []
    text = Detokenizer(lambda tokens: sizes.append(len(tokens)) or decode(tokens), [], [])
    assert len("".join(text.push([b"\x80"], last=n == 999) for n in range(1000))) == 1000
    assert max(sizes) < 200


@given(st.text("ab é漢😀", min_size=1, max_size=20), st.integers(1, 5))
def test_an_offset_is_that_of_the_character_which_a_token_begins_in(text, size):
    data, offsets = text.encode(), TextOffsets(decode, [b"x"], start=7)
    for start in range(0, len(data), size):
        before = data[:start].decode(errors="ignore")
        assert offsets.push(data[start : start + size]) == 7 + len(before)


def test_a_stray_byte_counts_as_one_character():
    assert list(map(TextOffsets(decode, []).push, [b"a", b"\xff", b"b", b"c"])) == [0, 1, 2, 3]
