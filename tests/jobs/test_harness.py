from contextlib import closing

from lm_eval.utils import make_table

from jobs.harness import HarnessModel


def test_the_flag_that_trusts_remote_code_reaches_the_job(zoo):
    with closing(HarnessModel.create_from_arg_string(f"pretrained={zoo.path()},trust_remote_code=True")) as model:
        assert model._prepared.job.model.trust_remote_code


def test_the_table_of_results_has_its_headers():
    results = {"results": {"t": {"acc,none": 0.5}}, "versions": {}, "n-shot": {"t": 0}, "higher_is_better": {}}
    assert "Tasks" in make_table(results).splitlines()[0]
