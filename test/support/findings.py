"""Small bags with one fault each, for `inspect`."""

from support.foreign_bags import LIDAR, inspected, messages, steady, write_bag


def only_finding(tmp_path, records):
    (finding,) = inspected(write_bag(tmp_path, records))["findings"]
    return finding


def sweeps(clouds, **options):
    times_ns = steady(10, len(clouds) / 10)[0]
    return [
        (LIDAR, t, messages().cloud(t, c, **options)) for t, c in zip(times_ns, clouds, strict=True)
    ]
