madtun_test(mad_test SOURCES formats_test.cpp USES madtun_mad madtun_pkey)
