import json

from benchmarks import three_tiers


def test_the_benchmark_finds_a_returning_prompt_in_a_lower_tier(tmp_path, capsys):
    prompts = [[1, 2], [3, 4], [5, 6], [1, 2]]
    records = (
        {"timestamp": 1000 * second, "input_length": 1025, "output_length": 2, "hash_ids": ids}
        for second, ids in enumerate(prompts, 1)
    )
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
    three_tiers.main([str(trace), "--sample=1", "--device=18", "--host=8", "--disk=100"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "4,100" in line]
    assert [(row[4], row[7]) for row in rows] == [("0.0000", "0.2498 |")] * 2
