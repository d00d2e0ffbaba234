#pragma once

#include <cstdint>
#include <string>

// The Python stacks of this process's threads, whatever they are doing, and without sending them a signal:
// that would cut short a `sleep` or a `poll` in C code.
namespace myext::stacks {

// Needs the GIL.
void prepare();
// In faulthandler's words; empty if they cannot be had. For a thread that Python does not know.
std::string capture();
// For `Description::find_model_site`.
uint32_t model_site();

}  // namespace myext::stacks
