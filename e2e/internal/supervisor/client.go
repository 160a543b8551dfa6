package supervisor

import (
	"errors"
	"net/rpc"
	"syscall"
)

// Client commands the supervisor of the folder that it names.
type Client string

// Start starts a process. With no command it starts the named one as it was.
func (c Client) Start(p Process) error { return call(c, "Start", p, &struct{}{}) }

// Signal signals a process if it is running.
func (c Client) Signal(name string, signal syscall.Signal) error {
	return call(c, "Signal", Kill{Name: name, Signal: signal}, &struct{}{})
}

// PIDs lists every process that was ever started. One that has exited has pid 0.
func (c Client) PIDs() (map[string]int, error) {
	pids := map[string]int{}
	err := call(c, "PIDs", struct{}{}, &pids)
	return pids, err
}

// Shutdown asks the supervisor to end, which it may do before it answers.
func (c Client) Shutdown() { _ = call(c, "Shutdown", struct{}{}, &struct{}{}) }

func call[Request, Reply any](c Client, method string, request Request, reply *Reply) error {
	connection, err := rpc.Dial("unix", SocketPath(string(c)))
	if err != nil {
		return err
	}
	return errors.Join(connection.Call("Service."+method, request, reply), connection.Close())
}
