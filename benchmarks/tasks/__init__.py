"""Every benchmarked model with its samples and its score, by name."""

from benchmarks.tasks import language, ocr, speech, vision, whisper

TASKS = {
    task.name: task for each in (vision, ocr, whisper, speech, language) for task in each.TASKS
}
