"""The benchmark's runner, checks, targets and page, on small inputs. Its figures need a GPU."""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import catalog
import contenders
import page
import page_tables
import pool
import profiles
import pytest
import results
import run
import torch
import workloads
from part import OURS, RATIOS, RELU, SCRATCH, Figures, Job, Part, Setting, Subject
from parts import PARTS, loops, networks
from shares import Share

import snncore

CASE, CPU = workloads.Case("LIF", (3, 500)), torch.device("cpu")


def smoke_run(tmp_path, *arguments):
    output = tmp_path / "results.json"
    command = [sys.executable, run.__file__, *arguments, "--smoke", "--output", output]
    environment = os.environ | {"SNN_BACKEND": "reference", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=environment, check=True)
    return results.load(output)


def test_a_run_saves_the_machine_the_versions_and_the_figures(tmp_path):
    case = str(workloads.USUAL)
    saved = smoke_run(tmp_path, "layers", "--cases", case, "--contenders", "snncore", "*.relu")
    assert saved["layers"]["versions"]["snncore"] == snncore.__version__
    assert saved["layers"]["host"]["cores"] >= 1
    assert [*saved["layers"]["figures"]] == [case]
    rows = saved["layers"]["figures"][case]
    assert rows.keys() == {OURS, RELU, RATIOS}
    assert min(rows[OURS]["us"], rows[RELU]["us"]) > 0
    with pytest.raises(SystemExit):  # Such figures must not reach the manual.
        page.main([str(tmp_path / "results.json")])


@pytest.mark.long
@pytest.mark.parametrize("name", PARTS)
def test_each_part_runs(tmp_path, name):
    figures = smoke_run(tmp_path, name)[name]["figures"]
    assert figures
    assert all(figures.values())


@pytest.mark.long
def test_another_checkout_is_timed_by_turns(tmp_path):
    details = tmp_path / "details.json"
    options = ["--baseline", page.ROOT, "--details", details]
    (saved,) = smoke_run(tmp_path, "host", "--cases", "PLIF, [4*", *options)["host"][
        "figures"
    ].values()
    (detailed,) = results.load(details)["host"]["figures"].values()
    assert [*saved] == [OURS]
    assert [len(row["rounds"]) for row in detailed.values()] == [2, 2]


def crash(setting):
    os._exit(1)


def idle(setting):
    return Subject(lambda: dict)


@pytest.mark.long
def test_a_job_that_ends_its_process_costs_no_other():
    part = Part([Job("a", "crash", crash), Job("a", "idle", idle)], lambda _: (), [], rounds=2)
    rows = {job.contender: row for job, row in pool.measure(part, CPU, True)}
    assert "its process ended" in rows["crash"]["failed"]
    assert rows["idle"]["us"] > 0


def count_starts(setting):
    (starts := Path(os.environ[SCRATCH], str(os.getpid()))).touch()
    return Subject(lambda: dict, figures={"starts": len([*starts.parent.iterdir()])})


def tick(setting):
    """Its build lasts until it has been paused."""
    started = time.perf_counter()
    while time.perf_counter() - setting.now() < 0.2 and time.perf_counter() < started + 60:
        time.sleep(0.01)
    return Subject(lambda: dict, figures={"paused_s": time.perf_counter() - setting.now()})


def refuse(setting):
    raise ValueError("no such layer")


@pytest.mark.long
def test_cases_that_overlap_start_twice_are_paused_and_fail_alone(monkeypatch):
    monkeypatch.setattr(results, "cores", lambda: 4)
    jobs = [
        Job("a", "", count_starts, "a", starts_twice=True),
        Job("b", "", tick, "b"),
        Job("c", "", refuse, "c"),
    ]
    part = Part(jobs, lambda _: (), [], batch_seconds=0.2, overlaps=True, times_host=True)
    rows = {job.case: row for job, row in pool.measure(part, CPU, True)}
    assert (rows["a"]["cold_starts"], rows["a"]["starts"]) == (1, 2)
    assert rows["b"]["paused_s"] > 0.2
    assert min(rows[case][field] for case in "ab" for field in ("us", "host_us")) > 0
    assert "in refuse" in profiles.as_text(Figures({"c": {OURS: rows["c"]}}))


def test_a_share_goes_to_the_lowest_rank_once_there_is_room():
    share, order = Share(3), []

    def take(rank, amount):
        with share.hold(rank, amount):
            order.append(rank)

    with ThreadPoolExecutor(2) as threads, share.hold(0, 2):
        for count, request in enumerate([(1, 9), (2, 1)], 1):  # The second alone would fit.
            threads.submit(take, *request)
            while len(share._waiting) + len(order) < count:
                time.sleep(0.001)
        assert order == []
    assert order == [1, 2]


def test_a_resumed_run_measures_only_the_unfinished_cases(tmp_path, monkeypatch):
    measured = []

    def measure(part, *_):
        measured.append([job.case for job in part.jobs])
        yield from ((job, {"us": len(measured)}) for job in part.jobs[:2])

    monkeypatch.setattr(pool, "measure", measure)
    output = tmp_path / "results.json"
    arguments = ["networks", "--smoke", "--resume", "--cases", "U-Net*", "VGG-11", "--output"]
    for _ in range(3):
        run.main([*arguments, str(output)])
    assert measured == [["VGG-11", "U-Net", "U-Net, inference"], ["U-Net, inference"]]
    saved = results.load(output)["networks"]
    assert [rows[OURS]["us"] for rows in saved["figures"].values()] == [1, 1, 2]
    results.save(output, {"networks": saved | {"gpu": {"name": "Another card"}}})
    with pytest.raises(SystemExit, match="another GPU"):
        run.main([*arguments, str(output)])


def hang(setting):
    time.sleep(300)


def test_a_part_ends_at_its_limit():
    part = Part([Job("a", "hang", hang), Job("b", "idle", idle)], lambda _: (), [], limit=0.5)
    rows = {job.contender: row for job, row in pool.measure(part, CPU, True)}
    assert "no answer" in rows["hang"]["failed"]
    assert "--limit" in rows["idle"]["failed"]


@pytest.mark.parametrize("name", [OURS, "loop", "loop, TorchScript"])
def test_results_are_checked_before_timing(quick_on_the_cpu, name):
    layer = contenders.CONTENDERS[name].make(CASE, workloads.draw(CASE, CPU)[0], snncore)
    assert contenders.check(name, CASE, layer, CPU)["flipped_share"] == 0
    for wrong in (lambda x: layer(1.01 * x), lambda x: layer(x) + 0.1 * (x - x.detach())):
        with pytest.raises(AssertionError, match="results differ"):
            contenders.check(name, CASE, wrong, CPU)


@pytest.mark.parametrize("case", workloads.LEARNED, ids=str)
def test_learned_cases_have_constants_for_each_feature(case):
    shapes = {p.shape for p in workloads.our_layer(case, None, CPU).parameters()}
    assert shapes == {case.shape[-1:]}


@pytest.mark.parametrize("case", workloads.INPUTS, ids=str)
def test_cases_with_more_arguments_are_checked_too(quick_kernels, device, case):
    case = case._replace(shape=(3, 4, 50))
    layer = workloads.our_layer(case, None, device)
    assert contenders.check(OURS, case, layer, device)["flipped_share"] == 0


def test_the_report_names_what_is_slow_or_has_failed():
    fast, slow, broken = map(str, workloads.TRAINING[:3])
    rows = {
        case: {OURS: {"us": us, "floor_bytes": 400}} for case, us in {fast: 410, slow: 800}.items()
    }
    rows[broken] = {OURS: {"failed": "in build"}}
    assert run.report(PARTS["layers"], Figures(rows, copy_bytes_per_us=1)) == [
        f"{broken}, snncore: failed in build",
        f"{slow}, over the floor: 2, for a target of at most 1.15",
    ]


def test_a_network_misses_its_target_if_it_is_slow_or_a_peer_fails():
    def missed(*rows):
        named = dict(zip((OURS, "SpikingJelly Triton", "loop"), rows, strict=True))
        return run.report(PARTS["networks"], Figures({"Spikformer": named}))

    assert missed({"us": 10}, {"us": 12}, {"us": 30}) == []
    (slow,) = missed({"us": 10}, {"us": 30}, {"us": 11})
    assert slow.startswith("Spikformer, speed-up: 1.1,")
    assert missed({"us": 10}, {"us": 30}, {"failed": "so"}) == ["Spikformer, loop: failed so"]


def test_the_means_have_targets_and_need_every_network():
    def case(us):
        return {OURS: {"us": 10}, "SpikingJelly Triton": {"us": us}, "loop": {"us": 99}}

    rows = {name + mode: case(17.5) for name in catalog.NETWORKS for mode in ("", ", inference")}
    (missed,) = run.report(networks.COMPILED, Figures(rows))
    assert missed.startswith("Geometric mean, inference, speed-up: 1.75,")
    rows["U-Net"] = case(17.5 * 2 ** len(catalog.NETWORKS))
    rows["U-Net"]["loop"] = rows["U-Net"]["SpikingJelly Triton"]
    del rows["VGG-11, inference"]
    ratios = networks.COMPILED.ratios(Figures(rows))
    training, inference = (each.value for each in ratios if each.case.startswith(networks.MEAN))
    assert training == pytest.approx(3.5)
    assert math.isnan(inference)


def test_a_network_has_a_cold_start_and_a_warm_one():
    row = {"cold_start_s": 62, "start_s": 16}
    assert run.report(networks.STARTS, Figures({"U-Net": {OURS: row}})) == [
        "U-Net, seconds to start, cold: 62, for a target of at most 60",
        "U-Net, seconds to start, warm: 16, for a target of at most 15",
    ]


def test_a_spikformers_host_has_its_target_in_each_dtype():
    rows = {OURS: {"host_us": 10}, "SpikingJelly Triton": {"host_us": 9}, "loop": {"host_us": 20}}
    names = [catalog.name_in("CIFAR Spikformer", dtype) for dtype in catalog.DTYPES]
    assert {*names} <= {job.case for job in networks.HOSTS.jobs}
    assert len(run.report(networks.HOSTS, Figures(dict.fromkeys(names, rows)))) == 3


def test_products_are_told_from_the_kernels_that_serve_them():
    products = [
        "nvjet_tst_192x192_64x4_2x1_v_bz_coopB_TNN",
        "sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc_execute_kernel__5x_cudnn",
        "void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_nt_align1>(Params)",
        "void wgrad2d_c1_k1_nhwc<__nv_bfloat16>(Params)",
        "void at::native::conv_depthwise2d_forward_kernel<3, float, int>()",
        *("matmul", "product", "spike_product"),
    ]
    others = [
        "void cudnn::engines_precompiled::nchwToNhwcKernel<float, float, float, false, true>()",
        "void cudnn::engines_precompiled::nhwcAddPaddingKernel<__nv_bfloat16, float, true>()",
        "void cudnn::engines_precompiled::convertTensor_kernel<float, float, float>()",
        "void cask_plugin__5x_cudnn::xmma__5x_cudnn::init_device_workspace_kernel<Wgrad>()",
        "triton_poi_fused_convolution_matmul_3",
        *("forward", "backward", "partial_moments", "Memset (Device)"),
    ]
    assert [*filter(profiles.is_product, products + others)] == products


def test_a_lifted_loop_misses_its_targets_if_it_is_slow():
    def missed(us, start_s, error=1):
        others = {loops.BY_HAND: 10, loops.PLAIN: 360, loops.GRAPH: 60}
        rows = {name: {"us": time} for name, time in others.items()}
        rows[OURS] = {"us": us, "error_over_allowed": error}
        rows[loops.START] = {"start_s": start_s}
        lines = run.report(PARTS["loops"], Figures({"Speech, T = 100": rows}))
        return [line.split(", ")[2].partition(":")[0] for line in lines]

    assert missed(12, 15) == []
    assert missed(12, 15, error=math.inf) == ["error over the allowed"]
    assert missed(12, 16) == ["seconds to start"]
    assert missed(13, 15) == ["over by hand", "speed-up", "speed-up over the CUDA graph"]


def test_all_loops_compile_at_once_on_a_card_of_80_gb():
    assert len(pool._first_wave(loops.LOOPS.jobs, 66)) == len(loops.LOOPS.jobs)


def loop_training(name, contender):
    return loops.LoopTraining(loops.Case(name, 4), contender, Setting(snncore, CPU, True))


@pytest.mark.parametrize(("name", "excess"), [("MLP", 0.05), ("Events", 1), ("over_time", 0.05)])
def test_a_wrong_output_or_gradient_fails_the_check_of_a_loop(name, excess):
    """On so tiny an input, one flipped spike moves the gradients of Events by a fifth."""

    def error(change):
        (training := loop_training(name, loops.PLAIN)).compile()
        forward = training.forward
        training.forward = lambda x: change(forward(x))
        return training.check()["error_over_allowed"]

    assert error(lambda y: y) == 0
    assert error(lambda y: y.roll(1, 0)) > 1
    assert error(lambda y: y + excess * (y - y.detach())) > 1
    assert error(lambda y: y * math.nan) > 1


@pytest.mark.parametrize("name", ["MLP", "Speech", "Events", "ResNet-18"])
def test_a_model_rewritten_by_hand_has_the_gradients_of_its_loop(monkeypatch, name):
    monkeypatch.setenv("SNN_BACKEND", "reference")
    gradients = []
    for contender in (loops.PLAIN, loops.BY_HAND):
        (training := loop_training(name, contender)).step()
        gradients.append([parameter.grad for parameter in training.model.parameters()])
    assert gradients[0][0].any()
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def made_up_run(name):
    """Gives every job of the part each kind of figure, and adds the ratios that follow."""
    fields = {"us", "floor_bytes", "graph_us", "peak_mib", "reserved_gib", "products_us"}
    fields |= {"cold_start_s", "parameters"}
    for table in page_tables.TABLES.values():
        lines = [*table.rows.values(), *table.columns.values()]
        fields |= {line.get("field", "us") for line in lines if line.get("contender") != RATIOS}
    figures = Figures({}, copy_bytes_per_us=1)
    for job in PARTS[name].jobs:
        rows = figures.rows.setdefault(job.case, {})
        assert job.contender not in rows, f"{job} is there twice"
        rows[job.contender] = dict.fromkeys(fields, 7000.0)
    for ratio in PARTS[name].ratios(figures):
        rows = figures.rows.setdefault(str(ratio.case), {})
        rows.setdefault(RATIOS, {})[ratio.name] = ratio.value
    machine = {"date": "2030-01-02", "gpu": {"name": "A card"}, "versions": {"torch": "9"}}
    return machine | {"figures": results.published(figures.rows)}


@pytest.mark.parametrize("name", page_tables.TABLES)
def test_a_whole_run_fills_each_row_and_column(name):
    table = page_tables.TABLES[name]
    text = page.filled(f"<!-- {name} -->\n<!-- end -->", {table.part: made_up_run(table.part)})
    assert f"| {' | '.join([table.corner, *table.columns])} |" in text
    assert all(f"\n| {label} |" in text for label in table.rows)
    assert f"`make bench-{table.part}`, A card, torch 9, 2030-01-02" in text


@pytest.mark.parametrize("path", page.PAGES, ids=lambda path: path.name)
def test_the_pages_match_the_results(path):
    text = path.read_text(encoding="utf-8")
    assert text == page.filled(text, results.load(results.PUBLISHED)), "run benchmarks/page.py"
    names = page_tables.TABLES if path.name == "performance.md" else ["headlines"]
    assert all(f"<!-- {name} -->" in text for name in names)


def test_the_loops_lead_the_headlines():
    runs = results.load(results.PUBLISHED) | {"loops": made_up_run("loops")}
    first = page.filled("<!-- headlines -->\n<!-- end -->", runs).splitlines()[2]
    assert first.endswith("**7.0 ms** with `snncore.compile`, and in 7.0 ms without (A card).")


def test_publishing_replaces_one_part_and_needs_the_headlines(tmp_path, monkeypatch):
    before = results.load(results.PUBLISHED)
    (tmp_path / "docs").mkdir()
    monkeypatch.setattr(page, "ROOT", tmp_path)
    monkeypatch.setattr(page, "PAGES", [tmp_path / shutil.copy(p, tmp_path) for p in page.PAGES])
    monkeypatch.setattr(results, "PUBLISHED", tmp_path / shutil.copy(results.PUBLISHED, tmp_path))
    new, measured = tmp_path / "new.json", {"layers": made_up_run("layers")}

    new.write_text(json.dumps({"layers": measured["layers"] | {"figures": {}}}))
    with pytest.raises(SystemExit, match="needs more figures of layers"):
        page.main([str(new)])
    assert results.load(results.PUBLISHED) == before

    new.write_text(json.dumps(measured))
    page.main([str(new)])
    assert results.load(results.PUBLISHED) == before | measured
    assert "| [4, 2^24] float32 | 7000 | 7000 |" in page.PAGES[0].read_text(encoding="utf-8")
    assert "takes **7000 µs**" in page.PAGES[1].read_text(encoding="utf-8")
    assert len([*tmp_path.glob("docs/sweep-*.png")]) == 2
