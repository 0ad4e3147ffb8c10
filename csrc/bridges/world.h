// What the framework bridges need of the engine that `init()` made. All of it is thread-safe, and
// none of it takes the GIL.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/operation.h"

namespace roundel {

class Engine;

namespace world {

struct Place {
  int rank, size, local_rank, local_size;
};

// `init()` sets the engine, and `shutdown()` sets it to null.
void set_engine(std::shared_ptr<Engine> engine, Place place);

// The error for anything that is asked before `init()`.
Status not_initialized();

// Nothing before `init()`.
std::optional<Place> place();
// The sorted ranks of a process set. Nothing for an unknown id, or before `init()`.
std::optional<std::vector<int>> process_set(int id);

// Returns at once. Every outcome, a bad argument too, arrives through the operation's `on_done`.
void submit(const std::shared_ptr<Operation>& operation);
// Returns when the operation is done, having done the work on this thread if it could.
void run(const std::shared_ptr<Operation>& operation);

// Counts one optimizer step of the wrapper called `watch`. If it returns true, the caller goes on
// to an operation of Kind::kCompareWeights with `watch` as its name and the weights as its inputs.
// That one waits for the other ranks only under `--check`, and only then can it fail.
bool count_step(const std::string& watch, int process_set);

}  // namespace world
}  // namespace roundel
