// Just enough of a test framework, so that the tests need nothing but the compiler.
#pragma once

#include <memory>
#include <string>

#include "engine/ranks.h"
#include "shm/segment.h"

namespace roundel {

bool add_test(const char* name, void (*body)());
[[noreturn]] void fail_test(const char* condition, const char* file, int line);

// All ranks of a test share this one mapping, which lets the thread sanitizer see their races.
std::shared_ptr<const Segment> make_segment(int size, int cores, bool has_relay = false);
// Hosts called "n0", "n1", ...
std::shared_ptr<const Hosts> make_hosts(std::vector<int> host_of);
inline auto one_host(int size) { return make_hosts(std::vector<int>(size)); }

inline bool contains(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

}  // namespace roundel

#define TEST(name)                                        \
  static void name();                                     \
  static const bool name##_added = add_test(#name, name); \
  static void name()

#define CHECK(...) ((__VA_ARGS__) ? void() : fail_test(#__VA_ARGS__, __FILE__, __LINE__))
