madtun_test(sqp_test
  SOURCES interfaces_test.cpp ipoib_addresses_test.cpp port_watcher_test.cpp send_workers_test.cpp
  USES madtun_sqp)
