from tests.migrate import generated
from tests.support import needs_our_engine


@needs_our_engine
def test_random_programs_keep_their_numbers_in_a_longer_run(tmp_path):
    seeds = range(3)
    assert dict(generated.faults(seeds, tmp_path)) == dict.fromkeys(seeds)
