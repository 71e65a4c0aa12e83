"""The process in which the simulator runs. It imports nothing of Eightfold's, so it starts quickly.

It reads a pickled model and then feeds from its standard input, and answers each in turn.
"""

import importlib
import os
import pickle
import sys
from typing import Any

import onnxruntime as ort

PROVIDER = "QNNExecutionProvider"
# Without a chip's number, the simulator compiles for one that lacks several kernels.
_SNAPDRAGON_8_GEN_3 = "57"
_FATAL_ONLY = 4


def _compiled(model: bytes | str) -> Any:
    package, options = importlib.import_module("onnxruntime_qnn"), ort.SessionOptions()
    ort.register_execution_provider_library(PROVIDER, package.get_library_path())
    settings = {
        "backend_path": package.get_qnn_htp_path(),
        "soc_model": _SNAPDRAGON_8_GEN_3,
        "offload_graph_io_quantization": "0",
    }
    devices = [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER]
    options.add_provider_for_devices(devices, settings)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.log_severity_level = _FATAL_ONLY
    # With a fallback, a graph that the provider cannot compile would silently run on the CPU.
    return ort.InferenceSession(model, options, enable_fallback=0)


def main() -> None:
    # The simulator prints to the standard output, so the answers go through a copy of that.
    answers, session = os.fdopen(os.dup(1), "wb"), None
    os.dup2(2, 1)
    answer: object
    while True:  # It ends with an EOFError if its parent does, and otherwise it is killed.
        request = pickle.load(sys.stdin.buffer)
        try:
            if session:
                answer = session.run(None, request)
            else:
                session = _compiled(request)
                answer = [
                    (part.ep_name, {node.name: node.op_type for node in part.get_nodes()})
                    for part in session.get_provider_graph_assignment_info()
                ]
        except Exception as error:  # The runtime's errors share no narrower base.
            answer = str(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()
