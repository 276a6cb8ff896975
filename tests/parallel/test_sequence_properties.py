from hypothesis import given, settings
from hypothesis import strategies as st

from mplearn.parallel.sequence import ReadableKernel, ring_attention, ulysses_attention
from tests.parallel.attention_oracle import MASKS, assert_exact
from tests.parallel.oracle import run_in_group
from tests.support import examples


@settings(max_examples=examples(15))
@given(
    ranks=st.integers(1, 5),
    length=st.integers(1, 23),
    sharing=st.integers(1, 3),
    options=st.fixed_dictionaries(
        {
            "mask": st.sampled_from(MASKS),
            "known": st.booleans(),
            "causal": st.booleans(),
            "zigzag": st.booleans(),
            "scale": st.sampled_from([None, 0.3]),
        }
    ),
)
def test_attention_is_exact_for_any_layout(ranks, length, sharing, options):
    def check(*place):
        assert_exact(ulysses_attention, place, length, sharing * ranks, ranks, **options)
        for kernel in (None, ReadableKernel()):
            assert_exact(ring_attention, place, length, 2 * sharing, 2, kernel=kernel, **options)

    run_in_group(check, ranks, list(range(ranks)))
