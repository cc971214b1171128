"""Settings against a node. The launch is a recorded one, and the node's devices are invented."""

import pytest

import recorded
from mpilaunch.checks import values
from mpilaunch.model.machine import Node
from mpilaunch.model.program import Parameter

ETHERNET = Node(interfaces=("lo", "ens5"), rdma_devices=(), components={"btl": ("self", "sm", "tcp")})
INFINIBAND = Node(interfaces=("lo", "ib0"), rdma_devices=("mlx5_0",), has_fabric=True)


def rules(node, setting, case="ompi5-mpirun-outside-ompi5"):
    name, _, value = setting.partition("=")
    parameters = {name.removeprefix("OMPI_MCA_"): Parameter(value, name)} if "_MCA_" in name else {}
    facts = recorded.judged(case).facts._replace(parameters=parameters)
    return [each.finding.rule for each in values.misfits(facts, node, {name: value})]


@pytest.mark.parametrize(
    ("node", "setting", "rule"),
    [
        (ETHERNET, "GLOO_SOCKET_IFNAME=ens", "no-such-device"),
        (ETHERNET, "GLOO_SOCKET_IFNAME=ens5,eth0", "no-such-device"),
        (ETHERNET, "NCCL_SOCKET_IFNAME==ens", "no-such-device"),
        (INFINIBAND, "NCCL_IB_HCA=mlx4", "no-such-device"),
        (INFINIBAND, "UCX_NET_DEVICES=mlx5_1:1", "no-such-device"),
        (ETHERNET, "OMPI_MCA_btl_tcp_if_include=ib0", "no-such-device"),
        (ETHERNET, "UCX_TLS=rc_x,self", "fabric-unavailable"),
        (ETHERNET, "FI_PROVIDER=efa", "fabric-unavailable"),
        (ETHERNET, "OMPI_MCA_btl=openib,self", "component-missing"),
        (ETHERNET, "OMPI_MCA_hwloc_base_binding_policy=none", "parameter-ignored"),
        (ETHERNET, "OMPI_MCA_btl_vader_single_copy_mechanism=none", "parameter-ignored"),
    ],
)
def test_what_does_not_fit(node, setting, rule):
    assert rules(node, setting) == [rule]


@pytest.mark.parametrize(
    ("node", "setting"),
    [
        (ETHERNET, "NCCL_SOCKET_IFNAME=eth,en"),
        (ETHERNET, "NCCL_SOCKET_IFNAME=^docker0"),
        (ETHERNET, "NCCL_SOCKET_IFNAME="),
        (INFINIBAND, "NCCL_IB_HCA==mlx5_0:1"),
        (INFINIBAND, "UCX_NET_DEVICES=all"),
        (ETHERNET, "UCX_NET_DEVICES=ens5"),
        (ETHERNET, "OMPI_MCA_btl_tcp_if_include=10.0.0.0/8"),
        (ETHERNET, "UCX_TLS=rc,sm"),
        (INFINIBAND, "FI_PROVIDER=verbs;ofi_rxm"),
        (ETHERNET, "OMPI_MCA_btl=vader,self"),
        (ETHERNET, "OMPI_MCA_btl=^openib"),
        (ETHERNET, "OMPI_MCA_rmaps_base_oversubscribe=0"),
        (Node(), "GLOO_SOCKET_IFNAME=eth0"),
        (Node(), "UCX_TLS=rc"),
    ],
)
def test_what_fits_or_is_unknown(node, setting):
    assert rules(node, setting) == []


def test_version_4_reads_its_own_names():
    assert rules(ETHERNET, "OMPI_MCA_hwloc_base_binding_policy=none", "ompi4-mpirun-outside-ompi4") == []
