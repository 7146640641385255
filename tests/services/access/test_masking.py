import json
import re
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raygate.domain.masking import Replacer, mask_text, masks

WORDS = st.text("ab\n", min_size=1, max_size=5).map(str.encode)


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(WORDS, min_size=1, max_size=4), st.lists(WORDS, max_size=12))
def test_the_output_is_the_same_however_the_stream_is_cut(secrets, chunks):
    replacer = Replacer(dict.fromkeys(secrets, b"*"))
    output = b"".join(map(replacer.feed, chunks)) + replacer.finish()
    longest_first = b"|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))
    assert output == re.sub(longest_first, b"*", b"".join(chunks))


def test_only_what_may_begin_a_secret_is_held_back():
    replacer = Replacer(masks(["secret"]))
    assert replacer.feed(b"50%\r60% sec") == b"50%\r60% "
    assert replacer.feed(b"ond") == b"second"


@pytest.mark.parametrize("show", [str, repr, json.dumps, lambda secret: repr({"KEY": secret, "other": "'\""})])
@pytest.mark.parametrize("secret", ["back\\slash-5d1e", 'quo"te-5d1e', "both'\"-5d1e", "é-5d1e", "a\nb-5d1e"])
def test_a_secret_is_masked_in_the_forms_that_python_prints(secret, show):
    assert "5d1e" not in mask_text(show(secret), [secret])


def test_a_message_hides_the_credentials_in_a_url():
    assert mask_text("installing git+https://user:word@example.com/a", []) == "installing git+https://***@example.com/a"


@pytest.mark.parametrize("password", ["plain-5d1e", "at@5d1e-word", "colon:5d1e", "per%20cent-5d1e"])
def test_the_password_of_a_url_is_masked_with_the_url_and_apart_from_it(password):
    url = f"https://user:{password}@example.com/simple"
    assert mask_text(f"{url}/torch/ refused", []) == "https://***@example.com/simple/torch/ refused"
    assert mask_text(f"login ('user', '{unquote(password)}')", [url]) == "login ('user', '***')"
