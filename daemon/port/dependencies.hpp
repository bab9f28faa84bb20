#pragma once

#include <string>

namespace madtun {

class Audit;
class DescriptorBudget;
class EventLoop;
class StateStore;
class SysfsWriter;
class Tracer;
class WaitingClients;

// The objects that all ports share. They outlive every port.
struct PortDependencies {
  EventLoop& loop;
  StateStore& store;
  Tracer& tracer;
  Audit& audit;
  DescriptorBudget& descriptors;
  SysfsWriter& sysfs;
  WaitingClients& waiting_clients;
  std::string runtime_dir;
};

}  // namespace madtun
