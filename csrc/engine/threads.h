// Threads of Roundel's own.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <memory>
#include <thread>

namespace roundel {

// It gets no signals, which belong to the script's threads.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  sigset_t all, before;
  sigfillset(&all);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&all, fault);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  std::unique_ptr<sigset_t, void (*)(sigset_t*)> restore(
      &before, [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); });
  return std::thread([=] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

}  // namespace roundel
