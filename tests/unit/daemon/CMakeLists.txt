madtun_test(daemon_test
  SOURCES
    descriptor_budget_test.cpp event_loop_test.cpp job_thread_test.cpp messages_test.cpp
    placement_test.cpp reconciler_test.cpp state_integrity_test.cpp state_json_test.cpp
    state_store_test.cpp worker_test.cpp
  USES madtun_daemon)
