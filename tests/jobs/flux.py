#!/usr/bin/python3
"""An imitation of the `flux` command in a batch job on the nodes n1 and n2, after flux-core 0.88's manual.

`flux broker` runs on each node. As under Flux, it is the broker that starts a `flux-shell` and its tasks, so they are
not below `flux run`, which shows as `flux-job`. The tasks get Flux's variables, and PMI-1 on a socket.
"""

import argparse
import ctypes
import json
import os
import socket
import subprocess
import sys
import threading

HOSTS = ("n1", "n2")
ANSWERS = {"getattr": "n[1-2]", "resource": "4", "hostlist": "n1", "config": "/mnt/flux/plugins"}


def rename(name):
    ctypes.CDLL(None).prctl(15, name.encode(), 0, 0, 0)


def broker():
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.bind(f"/mnt/flux/{socket.gethostname()}")
        server.listen()
        print("up", flush=True)
        while True:
            client = server.accept()[0]
            if not os.fork():
                rename("flux-shell")
                shell(client)
                os._exit(0)
            client.close()


def shell(client):
    message, (out, err, *links), _, _ = socket.recv_fds(client, 2**20, 16)
    argv, directory, environments = json.loads(message)
    tasks = []
    for environment, link in zip(environments, links or [None]):
        kept = [] if link is None else [link]
        environment |= {"PMI_FD": str(link)} if kept else {}
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "pass_fds": kept}
        tasks.append(subprocess.Popen(argv, env=environment, cwd=directory, start_new_session=True, **streams))
    client.send(bytes([max(128 - code if code < 0 else code for code in [task.wait() for task in tasks])]))


def start(host, argv, directory, environments, links=()):
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.connect(f"/mnt/flux/{host}")
    socket.send_fds(link, [json.dumps([argv, directory, environments]).encode()], [1, 2, *links])
    return link


def serve_pmi(link, values, barrier):
    for line in link.makefile():
        asked = dict(word.split("=", 1) for word in line.split())
        command, key = asked["cmd"], asked.get("key")
        if command == "barrier_in":
            barrier.wait()
        elif command == "put":
            values[key] = asked["value"]
        reply = {
            "init": "response_to_init pmi_version=1 pmi_subversion=1 rc=0",
            "get_maxes": "maxes kvsname_max=256 keylen_max=64 vallen_max=1024",
            "get_appnum": "appnum appnum=0",
            "get_my_kvsname": "my_kvsname kvsname=job",
            "barrier_in": "barrier_out",
            "put": "put_result rc=0",
            "get": f"get_result rc=0 value={values[key]}" if key in values else "get_result rc=-1",
            "finalize": "finalize_ack",
        }[command]
        link.sendall(f"cmd={reply}\n".encode())


def run(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("-N", "--nodes", type=int)
    parser.add_argument("-n", "--ntasks", type=int)
    parser.add_argument("--exclusive", action="store_true")
    for name in ("--requires", "--setopt", "--job-name"):
        parser.add_argument(name)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args(words)
    rename("flux-job")
    size, each = given.ntasks, given.ntasks // given.nodes
    job = {"FLUX_JOB_ID": f"f{os.getpid()}", "FLUX_JOB_NNODES": given.nodes, "FLUX_JOB_SIZE": size, "PMI_SIZE": size}
    values, barrier = {"PMI_process_mapping": f"(vector,(0,{given.nodes},{each}))"}, threading.Barrier(size)
    shells = []
    for node, host in enumerate(HOSTS[: given.nodes]):
        environments, links = [], []
        for local in range(each):
            own = job | dict.fromkeys(("FLUX_TASK_RANK", "PMI_RANK"), node * each + local)
            environments.append({**os.environ, **{n: str(v) for n, v in own.items()}, "FLUX_TASK_LOCAL_ID": str(local)})
            ours, theirs = socket.socketpair()
            threading.Thread(target=serve_pmi, args=(ours, values, barrier), daemon=True).start()
            links.append(theirs.detach())
        shells.append(start(host, given.command, os.getcwd(), environments, links))
    return max(link.recv(1)[0] for link in shells)


def main(command, *words):
    if command == "broker":
        return broker()
    if command == "run":
        return run(words)
    if command == "exec":
        assert words[:3] == ("--rank=all", "--noinput", "--dir=/")
        return max(link.recv(1)[0] for link in [start(host, words[3:], "/", [dict(os.environ)]) for host in HOSTS])
    print(ANSWERS.get(command, ""))
    return 0


sys.exit(main(*sys.argv[1:]))
