"""What tests read from a report, and the sums that every report keeps."""

POOLS = [
    "small",
    "adaptive",
    "exclusive",
    "persistent",
    "dedicated",
    "async",
    "spill",
    "unpooled",
    "mapped",
]


def assert_streams_add_up(report):
    for device in report["devices"]:
        streams = [each for each in report["streams"] if each["device"] == device["ordinal"]]
        assert sum(each["requests"] for each in streams) == device["requests"]
        assert sum(each["bytes_in_use"] for each in streams) == device["bytes_in_use"]
        assert all(list(each["pools"]) == POOLS for each in [device, *streams])
        for name, pool in device["pools"].items():
            for field in "number_allocs", "bytes_in_use", "bytes_padding":
                parts = (each["pools"][name]["usage"][field] for each in streams)
                assert sum(parts) == pool["usage"][field]
        for field in "requests", "bytes_in_use", "bytes_spilled":
            assert sum(call[field] for call in device["calls"].values()) == device[field]
        for field in "bytes_in_use", "bytes_reserved":
            assert sum(pool["usage"][field] for pool in device["pools"].values()) == device[field]


def assert_sites_add_up(report):
    for device in report["devices"]:
        sites = [each for each in report["sites"] if each["device"] == device["ordinal"]]
        for field in "requests", "bytes_in_use", "bytes_leaked":
            assert sum(each[field] for each in sites) == device[field]
        assert sum(each["bytes_at_peak"] for each in sites) == device["bytes_in_use_peak"]


def live(owner):
    """The bytes in each pool that has any, for a device or a stream."""
    usages = {name: pool["usage"]["bytes_in_use"] for name, pool in owner["pools"].items()}
    return {name: count for name, count in usages.items() if count}
