from stallscope.orchestrator.node import environment


def test_gloo_is_given_the_nodes_interface_and_nccl_is_left_to_choose(monkeypatch):
    monkeypatch.setattr(environment, "interface_of", {"10.0.0.2": "eth0"}.get)
    defaults = environment.node_defaults("10.0.0.2", 8)
    assert {name: value for name, value in defaults.items() if "IFNAME" in name} == {"GLOO_SOCKET_IFNAME": "eth0"}
