#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace madtun {

// Blocks all signals in the calling thread, for the lifetime of the object.
struct BlockedSignals {
  BlockedSignals() {
    sigset_t all_signals;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &old_mask);
  }
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &old_mask, nullptr); }
  sigset_t old_mask{};
};

// Starts a thread with all signals blocked, so that they are delivered to the program's own
// threads.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  const BlockedSignals blocked_signals;
  return std::thread([name, run = std::move(body)]() mutable {
    pthread_setname_np(pthread_self(), name);
    run();
  });
}

}  // namespace madtun
