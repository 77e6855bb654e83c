#pragma once

#include <sys/wait.h>
#include <unistd.h>

namespace sprat::core_test {

/// False too if the child crashes or hangs.
template <class Check>
bool holds_in_a_forked_child(Check check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

}  // namespace sprat::core_test
