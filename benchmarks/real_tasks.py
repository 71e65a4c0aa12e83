"""Every task of the real models' benchmark, by name.

task = TASKS["ocr-rec"]
path, calibration, test = task.path(), task.calibration(data), task.test(data)
"""

import real_language
import real_ocr
import real_speech
import real_vision
import real_whisper

_DOMAINS = (real_ocr, real_vision, real_whisper, real_speech, real_language)
_EVERY = [task for domain in _DOMAINS for task in domain.TASKS]

TASKS = {task.name: task for task in sorted(_EVERY, key=lambda task: task.is_stranger)}
