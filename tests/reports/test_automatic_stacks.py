"""SPILLWAY_STACKS=auto, which is the default."""

from harness import PROGRAMS, MiB, play, reports, run, wait_until


def test_stacks_start_with_the_first_spill_and_name_its_request(tmp_path):
    command = [PROGRAMS / "known_causes", "one_large_grid"]
    for name, options in {"fits": {}, "never": {"mib": 256, "stacks": 0}}.items():
        run(command, tmp_path, report=f"{name}.json", **options)
        report = reports(tmp_path)[f"{name}.json"]
        assert report["sites"] == report["frame_table"] == []
    run(command, tmp_path, mib=256, report="r.json")
    report = reports(tmp_path)["r.json"]
    held = {bool(site["frames"]): site["bytes_at_peak"] for site in report["sites"][:2]}
    assert held == {True: 300 * MiB, False: 40 * MiB}
    assert sum(site["bytes_at_peak"] for site in report["sites"]) == 348 * MiB


def look_for_libunwind(cuda):
    def is_loaded():
        with open("/proc/self/maps") as maps:
            return "libunwind" in maps.read()

    cuda.allocate(10 * MiB)
    assert not is_loaded()
    cuda.allocate(100 * MiB)
    wait_until(is_loaded)


def test_the_unwinder_is_loaded_only_when_stacks_start(tmp_path):
    play(look_for_libunwind, tmp_path, mib=64)
