from dass.study.running import StudyMonitor, run_study
from dass.study.summary import Summary

__all__ = ["StudyMonitor", "Summary", "run_study"]
