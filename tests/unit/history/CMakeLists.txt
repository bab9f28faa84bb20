madtun_test(history_test SOURCES history_test.cpp USES madtun_history)
