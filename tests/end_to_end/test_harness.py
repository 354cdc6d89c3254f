import json
import logging
from contextlib import closing

import lm_eval
import pytest
import ray
from lm_eval.tasks import TaskManager

from shardgen import harness_model

ROWS = [
    {"q": f"Question {i}" + " and more" * (40 * (i == 3)), "options": ["yes", "yes, always", "no"], "gold": i % 3}
    for i in range(4)
]
KINDS = {
    "multiple_choice": {"doc_to_choice": "options", "doc_to_target": "gold", "num_fewshot": 1},
    "generate_until": {"doc_to_target": "q", "generation_kwargs": {"until": ["e"], "max_gen_toks": 8}},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "q"},
}


def test_local_tasks_get_the_answers_of_the_hf_backend(zoo, cluster, tmp_path, caplog):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    for kind, keys in KINDS.items():
        task = {"task": kind, "output_type": kind, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task | {"doc_to_text": "{{ q }}\nA:"} | keys))

    def answers(**model):
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        samples = lm_eval.simple_evaluate(**model, tasks=list(KINDS), task_manager=manager, bootstrap_iters=0)[
            "samples"
        ]
        return {kind: [response for sample in samples[kind] for response in sample["filtered_resps"]] for kind in KINDS}

    theirs = answers(model="hf", model_args={"pretrained": zoo.path()}, device="cpu")
    keys = {"model.dtype": "float32", "cluster.gpus_per_actor": 0, "cluster.cpus_per_actor": 1, "cluster.actors": 1}
    model = harness_model(zoo.path(), keys)
    with ray.init(cluster.address), closing(model), caplog.at_level(logging.INFO, "shardgen"):
        ours = answers(model=model)
    assert caplog.text.count(f"loading {zoo.path()}") == 1
    assert ours["generate_until"] == theirs["generate_until"]
    assert ours["loglikelihood_rolling"] == pytest.approx(theirs["loglikelihood_rolling"], rel=1e-4)
    assert ours["multiple_choice"] == [
        (pytest.approx(score, abs=1e-3), is_greedy) for score, is_greedy in theirs["multiple_choice"]
    ]
