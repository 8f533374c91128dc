; What the CPU runtime needs only inside Python. It continues `threads.ll`.

; ---- Threads that move from team to team, for `team.py`.

; A signal that counts the seats that a thread has been given, and the latest of those seats.
%mailbox = type { %signal, ptr }

; What a thread of a crew does for ever: it helps a team until that is dismissed, and then waits for another seat.
define ptr @stepwell_serve(ptr %mailbox) {
entry:
  %seat.field = getelementptr %mailbox, ptr %mailbox, i32 0, i32 1
  br label %serve
serve:
  %seen = load atomic i32, ptr %mailbox acquire, align 4
  %seat = load atomic ptr, ptr %seat.field acquire, align 8
  call ptr @stepwell_help(ptr %seat)
  %team.field = getelementptr %seat, ptr %seat, i32 0, i32 0, i32 1
  %team = load ptr, ptr %team.field
  call void @await(ptr %team, ptr %mailbox, i32 %seen)
  br label %serve
}

; Give a thread a seat in a team, which may have been dismissed before. A thread has the same number in every team.
define void @stepwell_seat(ptr %mailbox, ptr %team, i64 %number) {
  %dismissed = getelementptr %team, ptr %team, i32 0, i32 3
  store atomic i64 0, ptr %dismissed release, align 8
  %seat = getelementptr %team, ptr %team, i32 0, i32 4, i64 %number
  %seat.field = getelementptr %mailbox, ptr %mailbox, i32 0, i32 1
  store atomic ptr %seat, ptr %seat.field release, align 8
  call void @post(ptr %team, ptr %mailbox, i32 1)
  ret void
}

; ---- Loops that Ctrl-C can stop, for `interrupts.py`.

; It lies just before the frame: the tests to go until the clock is read, and how many there were the last time; what
; the clock said then; when signals are next handled, or 0; and the type, value and traceback of what a handler raised.
%watch = type { i64, i64, i64, i64, ptr, ptr, ptr }

declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Fetch(ptr, ptr, ptr)

; This stands in for `stepwell_test_v1`, which every turn of a loop calls.
define i1 @stepwell_watching_test(ptr %frame, i8 %flag) {
entry:
  %watch = getelementptr %watch, ptr %frame, i64 -1
  %before = load i64, ptr %watch
  %left = sub i64 %before, 1
  store i64 %left, ptr %watch
  %due = icmp eq i64 %left, 0
  br i1 %due, label %look, label %test
look:
  call void @read_clock(ptr %frame, ptr %watch)
  br label %test
test:
  %result = tail call i1 @stepwell_test_v1(ptr %frame, i8 %flag)
  ret i1 %result
}

; Handle signals every tenth of a second: taking the GIL can take 5 ms. While the clock stands still between readings,
; the loop is a tight one, and the clock is read at only one test in up to 16.
define internal void @read_clock(ptr %frame, ptr %watch) noinline {
entry:
  %now = call i64 @now(i32 6)  ; CLOCK_MONOTONIC_COARSE, which ticks every few milliseconds
  %stride.field = getelementptr %watch, ptr %watch, i32 0, i32 1
  %last.field = getelementptr %watch, ptr %watch, i32 0, i32 2
  %deadline.field = getelementptr %watch, ptr %watch, i32 0, i32 3
  %stride = load i64, ptr %stride.field
  %last = load i64, ptr %last.field
  %deadline = load i64, ptr %deadline.field
  %doubled = shl i64 %stride, 1
  %longer = call i64 @llvm.umin.i64(i64 %doubled, i64 16)
  %tight = icmp eq i64 %now, %last
  %next = select i1 %tight, i64 %longer, i64 1
  store i64 %next, ptr %watch
  store i64 %next, ptr %stride.field
  store i64 %now, ptr %last.field
  %early = icmp slt i64 %now, %deadline
  br i1 %early, label %done, label %due
due:
  %later = add i64 %now, 100000000
  store i64 %later, ptr %deadline.field
  %begun = icmp ne i64 %deadline, 0
  %healthy = call i1 @stepwell_test_v1(ptr %frame, i8 1)
  %go = and i1 %begun, %healthy
  br i1 %go, label %handle, label %done
handle:
  %gil = call i32 @PyGILState_Ensure()
  %outcome = call i32 @PyErr_CheckSignals()
  %raised = icmp ne i32 %outcome, 0
  br i1 %raised, label %stop, label %release
stop:
  %type = getelementptr %watch, ptr %watch, i32 0, i32 4
  %value = getelementptr %watch, ptr %watch, i32 0, i32 5
  %traceback = getelementptr %watch, ptr %watch, i32 0, i32 6
  call void @PyErr_Fetch(ptr %type, ptr %value, ptr %traceback)
  %status = getelementptr %frame, ptr %frame, i32 0, i32 7
  store i64 -2, ptr %status
  br label %release
release:
  call void @PyGILState_Release(i32 %gil)
  br label %done
done:
  ret void
}
