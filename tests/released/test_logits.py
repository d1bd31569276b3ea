"""The cpu backend's logits are the same bytes on every PC, so a change to its arithmetic shows here."""

import pytest

from benchmarks.logit_digests import BACKENDS, digest, write_model

DIGESTS = {
    "qwen4exp": "9a603f0824a11827665884a532fcd7fae9028c891e79cca81fb8fef737fdd924",
    "granitemoe": "dfd0d55095ea703077b30d62347648616eeb8726c93ecf7de1cfd79f9d956a4d",
    "qwen35moe": "85721fce495b13422d2790c5e61bab4088d0c3555a555906ce3440e214e99c89",
    "qwen3moe": "33f64f26ee54e0f8d42d1c0fd2fd24019af455b1de2d75e58deb5c6ef0d06ee6",
    "gpt-oss": "99f5c34cf58d94ca2e7ea39fed17de84dd1cf1119f583781aadbcd296b7ba583",
}


@pytest.mark.parametrize("family", DIGESTS)
def test_the_cpu_backend_gives_the_recorded_logits(tmp_path, family):
    found = digest(write_model(tmp_path, family), family, BACKENDS["cpu"])
    assert found.sha256 == DIGESTS[family]
    assert min(found.drafts_accepted, found.prompt_tokens_reused) > 0
