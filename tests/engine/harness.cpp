// Runs every test, or those whose name contains the argument.
#include "harness.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace roundel {
namespace {

constexpr unsigned kSecondsPerTest = 300;

std::vector<std::pair<const char*, void (*)()>>& tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

}  // namespace

bool add_test(const char* name, void (*body)()) {
  tests().emplace_back(name, body);
  return true;
}

void fail_test(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "\n%s:%d: failed: %s\n", file, line, condition);
  std::abort();
}

std::shared_ptr<const Segment> make_segment(int size, int cores, bool has_relay) {
  int fd = memfd_create("roundel-test", MFD_CLOEXEC);
  auto segment = std::make_shared<const Segment>(fd, size, cores, has_relay);
  close(fd);
  return segment;
}

std::shared_ptr<const Hosts> make_hosts(std::vector<int> host_of) {
  std::vector<std::string> names;
  for (size_t host : host_of) {
    if (host == names.size()) names.push_back("n" + std::to_string(host));
  }
  return std::make_shared<const Hosts>(std::move(names), std::move(host_of));
}

}  // namespace roundel

int main(int argc, char** argv) {
  int passed = 0;
  for (auto [name, body] : roundel::tests()) {
    if (argc > 1 && !roundel::contains(name, argv[1])) continue;
    std::fprintf(stderr, "%s\n", name);
    alarm(roundel::kSecondsPerTest);
    body();
    ++passed;
  }
  std::fprintf(stderr, "%d tests passed\n", passed);
  return passed == 0;
}
