import pytest

from carla_sync.errors import BadInputError
from carla_sync.files.ros_parameters import read_parameter_file

ARGUMENTS = ("duration", "output", "record", "topics", "weather", "extra")


@pytest.fixture
def read(tmp_path):
    def read_text(text, namespace="/"):
        (path := tmp_path / "params.yaml").write_text(text.replace("RP", "ros__parameters"))
        return read_parameter_file(path, namespace, ("bridge", "recorder"), ARGUMENTS)

    return read_text


@pytest.mark.parametrize(
    ("section", "namespace", "applies"),
    [
        ("bridge", "/", True),
        ("/bridge", "/", True),
        ("bridge", "/a", False),
        ("a/bridge", "/a", True),
        ("/b/bridge", "/a", False),
        ("/*", "/", True),
        ("/*", "/a", False),
        ("/*/bridge", "/a", True),
        ("/*/bridge", "/a/b", False),
        ("/**", "/a/b", True),
        ("/**/bridge", "/", True),
        ("/a/**", "/a/b", True),
        ("/a/**", "/ab", False),
        ("bridge_node", "/", False),
    ],
)
def test_sections_match_nodes_by_the_wildcards_of_ros(read, section, namespace, applies):
    found = read(f"{section}: {{RP: {{duration: 5}}}}", namespace)
    assert (found.applies, not found.unused) == (applies, applies)
    assert found.arguments == ({"duration": "5"} if applies else {})


def test_a_namespace_may_be_written_as_nested_keys(read):
    text = "a: {bridge: {RP: {duration: 5}}}\nb: {bridge: {RP: {duration: 6}}}"
    assert read(text, "/b").arguments == {"duration": "6"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_section_that_names_a_node_overrides_a_wildcard(read, order):
    sections = ["/**: {RP: {duration: 5, record: no}}", "bridge: {RP: {duration: 3}}"]
    assert read("\n".join(sections[::order])).arguments == {"duration": "3", "record": "no"}


def test_values_are_what_one_would_type_as_arguments(read):
    found = read("/**: {RP: {output: 2027_01_01, topics: [/a, /b], weather: {wetness: 8}, extra:}}")
    assert found.arguments == {
        "output": "2027_01_01",
        "topics": "/a,/b",
        "weather": "{wetness: '8'}",
        "extra": "",
    }


def test_other_parameters_stay_with_their_nodes(read):
    found = read("/**: {RP: {use_sim_time: true}}\nrecorder: {RP: {depth: 1, none: []}}")
    assert found.others == {
        "bridge": {"use_sim_time": True},
        "recorder": {"use_sim_time": True, "depth": "1"},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a node's name"),
        ("duration: 5", "line 1: duration: expected a node's name"),
        ("RP: {duration: 5}", "expected a node's name"),
        ("bridge: {ros_parameters: {duration: 5}}", "then ros__parameters"),
        ("bridge: {RP: [5]}", "expected NAME: VALUE"),
        ("bridge: {RP: {duration: 5}", "not valid YAML"),
        ("bridge:\n  RP:\n    duraton: 5", r"line 3: .*did you mean duration\?"),
        ("bridge: {RP: {extra: [a, b]}}", "a single value"),
        ("bridge: {RP: {topics: [[a]]}}", "a list such as"),
        ("bridge: {RP: {duration: 5}}\nrecorder: {RP: {duration: 6}}", "bridge has 5"),
    ],
)
def test_a_bad_file_is_refused(read, text, message):
    with pytest.raises(BadInputError, match=message):
        read(text)
