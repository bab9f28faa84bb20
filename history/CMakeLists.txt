madtun_library(history
  SOURCES entry.cpp query.cpp reader.cpp writer.cpp
  USES madtun_control madtun_policy)
