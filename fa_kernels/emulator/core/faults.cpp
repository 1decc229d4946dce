// The facts of a fault, as JSON. faults.py puts them into words.
#include <stdarg.h>
#include <stdio.h>

#include "machine.hpp"

void append(Text& text, const char* format, ...) {
  va_list arguments, again;
  va_start(arguments, format);
  va_copy(again, arguments);
  int length = vsnprintf(nullptr, 0, format, arguments);
  if (length > 0) {
    vsnprintf(text.extend(length + 1), length + 1, format, again);
    text.pop();
  }
  va_end(again);
  va_end(arguments);
}

void append_fields(Text& text, Fields fields) {
  for (const Field& field : fields)
    append(text, ",\"%s\":%lld", field.name, (long long)field.value);
}

void describe(Machine& m, Text& text, const char* what, u32 lane, Fields fields) {
  text.clear();
  append(text, "{\"what\":\"%s\"", what);
  append_fields(
      text,
      {{"pc", m.pc()}, {"block", m.warp->block->index}, {"thread", m.warp->index * 32 + lane}});
  append_fields(text, fields);
  append(text, "}");
}

void fail(Machine& m, const char* what, u32 lane, Fields fields) {
  describe(m, m.fault, what, lane, fields);
  throw Fault();
}

static void describe_wait(Text& text, const Warp& w, u32 lanes, Wait wait) {
  u32 lane = first_lane(lanes), target = w.target[lane];
  append(text, "{\"lanes\":%u", lanes);
  append_fields(text, {{"block", w.block->index},
                       {"warp", w.index},
                       {"pc", w.pc[lane]},
                       {"wait", wait},
                       {"target", wait == Wait::Spin ? 0 : target}});
  if (wait == Wait::Barrier) {
    const Barrier& barrier = w.block->barriers[target];
    append_fields(text, {{"arrived", barrier.arrived}, {"expected", barrier.expected}});
  }
  for (const MBarrier& barrier : w.block->mbarriers) {
    if (wait != Wait::MBarrier || barrier.address != target) continue;
    append_fields(text, {{"phase", barrier.phase},
                         {"pending", barrier.pending},
                         {"expected", barrier.expected},
                         {"bytes", barrier.bytes}});
  }
  append(text, "},");
}

void fail_deadlocked(Machine& m, Cluster& cluster) {
  m.fault.clear();
  append(m.fault, "{\"what\":\"deadlock\",\"waiters\":[");
  for (const Warp& w : cluster.warps) {
    for (u32 left = w.live; left;) {
      u32 lane = first_lane(left);
      bool parked = w.parked >> lane & 1;
      u32 alike = 0;
      for (u32 other : Lanes{left & (parked ? w.parked : ~w.parked)}) {
        bool same = w.pc[other] == w.pc[lane] && (!parked || w.target[other] == w.target[lane]);
        alike |= u32(same) << other;
      }
      describe_wait(m.fault, w, alike, parked ? w.wait[lane] : Wait::Spin);
      left &= ~alike;
    }
  }
  m.fault.pop();
  append(m.fault, "]}");
  throw Fault();
}
