#pragma once

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>

// Defines a test, which test_core.py finds by this spelling and runs in a process of its own.
#define TEST(name)                                                                   \
  void name();                                                                       \
  const bool name##_is_listed = myext::testing::tests().emplace(#name, name).second; \
  void name()

#define CHECK(condition) ((condition) ? void() : myext::testing::fail(__FILE__, __LINE__, #condition))

namespace myext::testing {

inline std::map<std::string, std::function<void()>>& tests() {
  static std::map<std::string, std::function<void()>> all;
  return all;
}

// What this thread is checking, for a failure's report.
inline thread_local std::string context;

// From then on no wait looks around by itself, so one that is not woken hangs, and the test is ended.
void forbid_lost_wake_ups();

[[noreturn]] inline void fail(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: failed: %s\n%s\n", file, line, condition, context.c_str());
  std::_Exit(1);
}

}  // namespace myext::testing
