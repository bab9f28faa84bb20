madtun_test(tunnel_test SOURCES stream_test.cpp reliable_stream_test.cpp tunnel_test.cpp USES madtun_tunnel)
