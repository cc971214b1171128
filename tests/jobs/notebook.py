"""Uses the mpilaunch kernel as a notebook does: MPI, an interrupt, a restart, and MPI again."""

from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(kernel_name="mpilaunch")


def execute(code):
    def show(message):
        content = message["content"]
        if content.get("text", "").startswith("busy"):
            manager.interrupt_kernel()
        elif message["msg_type"] in ("stream", "error"):
            print(content.get("text") or content["ename"])

    client.execute_interactive(code, output_hook=show, stop_on_error=False, timeout=50)


HELLO = "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"
execute(HELLO)
execute("state = 'kept'; print('busy', flush=True)\nwhile True: pass")
execute("print(state)")
manager.restart_kernel(now=True)
client.stop_channels()
client = manager.client()
client.start_channels()
client.wait_for_ready(50)
execute("print(state)")
execute(HELLO)
manager.shutdown_kernel()
